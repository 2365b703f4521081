package cli

import (
	"context"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/switchyard-proxy/switchyard/internal/cli/show"
	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

// maxProbed is the most addresses that a probe may name.
const maxProbed = 16

type explainVerb struct{ node string }

func (t *Tool) explainCommand() *cobra.Command {
	var v explainVerb
	command := &cobra.Command{
		Use:   "explain (service/NAME | pod/NAME | IP[:PORT] | :NODEPORT) [--node NODE] [--probe]",
		Short: "Say where a Service's traffic goes, and why",
		Long: `Say where a Service's traffic goes, and why each other endpoint is left out. For a
pod or its IP, say which Services use it and which leave it out.

With --node, that node reads its kernel back; if it disagrees, or cannot be asked, the
exit status is 2. Without, the answer is for the fleet and names the nodes that differ;
the exit status is 2 if that is for a fault, or if no endpoint is in use.

With --probe, the node (or three that are drawn) opens TCP connections through the
frontend and to some endpoints. The exit status is 2 if one fails, or there is no endpoint.`,
		Example: `  switchyard explain service/web -n shop
  switchyard explain --node node-a 10.96.0.10:53 --probe
  switchyard explain pod/web-5f4884758f-2m98k`,
		Args: between(1, 1), ValidArgsFunction: t.firstArgument(serviceNames), RunE: t.verb(v.run),
	}
	command.Flags().StringVar(&v.node, "node", "", "The node to explain it on: the client's own, or the one where its packets enter the cluster.")
	command.Flags().BoolVar(&t.options.Probe, "probe", false, "Try connections too. This needs a permission of its own.")
	completeFlag(command, "node", t.completer(nodeNames))
	return command
}

func (v *explainVerb) request(c call) (*pb.ExplainRequest, error) {
	request := &pb.ExplainRequest{Node: v.node}
	switch kind, name, hasKind := strings.Cut(c.args[0], "/"); {
	case hasKind && slices.Contains([]string{"pod", "pods", "po"}, strings.ToLower(kind)):
		namespace, err := c.serviceNamespace()
		request.Subject = &pb.ExplainRequest_Pod{Pod: namespace + "/" + name}
		return request, err
	case strings.ContainsAny(c.args[0], ".:"): // no Service's name has either
		request.Subject = &pb.ExplainRequest_Address{Address: c.args[0]}
		return request, nil
	}
	service, err := c.service(c.args[0])
	request.Subject = &pb.ExplainRequest_Service{Service: service}
	return request, err
}

func (v *explainVerb) run(ctx context.Context, c call) error {
	request, err := v.request(c)
	if err != nil {
		return err
	}
	return c.Inspect(ctx, 2*callTimeout, func(ctx context.Context, client pb.InspectClient) error {
		answer, err := client.Explain(ctx, request)
		if err != nil {
			return err
		}
		for _, e := range answer.GetServices() {
			if c.options.Probe && len(e.GetFrontends()) > 0 {
				probe := &pb.ProbeRequest{Service: e.GetService(), Node: v.node, Only: probed(request, answer.GetOfEndpoint(), e)}
				if e.Probe, err = client.Probe(ctx, probe); err != nil {
					return err
				}
			}
			c.badNews = c.badNews || show.ShowsTrouble(e, answer.GetOfEndpoint())
		}
		return c.printer.Explain(v.node, answer)
	})
}

// probed returns the frontends or the endpoints that were asked about, or nothing for a whole Service.
func probed(request *pb.ExplainRequest, ofEndpoint bool, e *pb.Explanation) (addresses []string) {
	for _, f := range e.GetFrontends() {
		if request.GetService() == "" && !ofEndpoint {
			addresses = append(addresses, f.GetAddress())
		}
		for _, endpoint := range f.GetEndpoints() {
			if ofEndpoint && !slices.Contains(addresses, endpoint.GetAddress()) {
				addresses = append(addresses, endpoint.GetAddress())
			}
		}
	}
	return addresses[:min(len(addresses), maxProbed)]
}

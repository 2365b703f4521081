package ipvs

import (
	"fmt"

	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// adopt claims the sockets that are newly wanted. A virtual server that is
// there already is kept, with its connections, if a Service proxy left it.
// Otherwise it is another program's, and the Service is refused.
func (b *Backend) adopt(refusal backend.Refusal) error {
	occupied := set[state.Socket]{}
	for socket := range b.model.dirty {
		if b.model.servers[socket] == nil || b.owned.has(socket) {
			continue
		}
		if exists, err := b.kernel.table.has(socket); err != nil {
			return err
		} else if exists {
			occupied.add(socket)
		} else {
			b.owned.add(socket)
		}
	}
	if len(occupied) == 0 {
		return nil
	}
	kubeProxy, err := b.kernel.kubeProxyInventory()
	if err != nil {
		return err
	}
	adopted := 0
	for socket := range occupied {
		s := b.model.servers[socket]
		// Only a Service proxy serves a ClusterIP, and it will have made the port's
		// other servers too. This finds ours if the ipsets were lost while the agent was down.
		clusterSocket, _ := s.clusterSocket()
		inherited := occupied.has(clusterSocket) && !covers(b.options.ExcludeCIDRs, socket.Addr)
		if inherited || kubeProxy.hasServer(socket, b.model.otherAddrs) {
			b.owned.add(socket)
			adopted++
		} else {
			refusal[s.service.Name] = fmt.Errorf("another program has a virtual server on %s: delete it, or move the Service", socket)
		}
	}
	if adopted > 0 {
		b.settings.Log.Info("Adopted existing virtual servers", zap.Int("count", adopted))
	}
	return nil
}

// Package load sends requests at a steady rate and counts those that are lost.
// The drills run it in their own process and, through the workload program, in pods.
package load

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/net/dns/dnsmessage"
)

const (
	interval = 50 * time.Millisecond
	// timeout is long, so that a busy machine does not count as a loss.
	timeout = 10 * time.Second
	// maxExamples bounds the losses that a Result describes.
	maxExamples = 5
)

// The one record that the drills' DNS server has.
const (
	RecordName    = "drill.example."
	RecordAddress = "192.0.2.53"
)

// Target is the two Services, as one client dials them.
type Target struct{ HTTP, DNS netip.AddrPort }

// Result is what became of the requests.
type Result struct {
	Sent, Lost int
	Examples   []string
}

// Run sends until ctx ends, and then waits for the answers that are still due.
// No request waits for the one before it, so an outage does not thin the traffic out.
func Run(ctx context.Context, target Target) Result {
	var (
		result  Result
		mu      sync.Mutex
		pending sync.WaitGroup
	)
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for ctx.Err() == nil {
		for _, request := range []func() error{target.get, target.resolve} {
			pending.Go(func() {
				began := time.Now()
				err := request()
				mu.Lock()
				defer mu.Unlock()
				result.Sent++
				if err == nil {
					return
				}
				result.Lost++
				if len(result.Examples) < maxExamples {
					result.Examples = append(result.Examples, fmt.Sprintf("%s: %v", began.UTC().Format("15:04:05.000"), err))
				}
			})
		}
		select {
		case <-ticker.C:
		case <-ctx.Done():
		}
	}
	pending.Wait()
	return result
}

// get makes a new connection each time, since only a first packet is looked up in the rules.
func (t Target) get() error {
	// A dial outlives its request, and in an outage they would use up the process's sockets.
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true, DialContext: (&net.Dialer{Timeout: timeout}).DialContext}, Timeout: timeout}
	response, err := client.Get("http://" + t.HTTP.String())
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if _, err = io.Copy(io.Discard, response.Body); err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s answers %s", t.HTTP, response.Status)
	}
	return err
}

// resolve asks only once. A resolver, like TCP, would hide a lost packet by sending it again.
func (t Target) resolve() error {
	message := dnsmessage.Message{Questions: []dnsmessage.Question{
		{Name: dnsmessage.MustNewName(RecordName), Type: dnsmessage.TypeA, Class: dnsmessage.ClassINET},
	}}
	query, err := message.Pack()
	if err != nil {
		return err
	}
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(t.DNS))
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	if _, err := conn.Write(query); err != nil {
		return err
	}
	reply := make([]byte, 512)
	n, err := conn.Read(reply)
	if err != nil {
		return err
	}
	if err := message.Unpack(reply[:n]); err != nil {
		return err
	}
	for _, answer := range message.Answers {
		if record, ok := answer.Body.(*dnsmessage.AResource); ok && netip.AddrFrom4(record.A).String() == RecordAddress {
			return nil
		}
	}
	return fmt.Errorf("%s does not know %s: %v", t.DNS, RecordName, message.RCode)
}

package modes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/switchyard-proxy/switchyard/dataplane/internal/backend"
	"github.com/switchyard-proxy/switchyard/dataplane/internal/xtables"
	"github.com/switchyard-proxy/switchyard/internal/state"
)

// Family is the open back end of one IP family.
type Family struct {
	backend.Settings
	Backend backend.Backend
}

// Backends are a mode's back ends on this host.
type Backends struct {
	Families []Family
	// Unsupported says why a family has none.
	Unsupported map[state.Family]error
}

// Open checks the host, and opens a back end for each family that it supports.
// That loads the kernel's modules, and in IPVS mode sets its sysctls.
func (m Mode) Open(ctx context.Context, options Options, required state.Family) (Backends, error) {
	opened := Backends{Unsupported: map[state.Family]error{}}
	for _, family := range state.Families {
		f := Family{Settings: backend.Settings{
			Family: family, MasqueradeMark: 1 << options.MasqueradeBit, MasqueradeAll: options.MasqueradeAll,
			Log:     options.Log.With(zap.Stringer("family", family)),
			Metrics: prometheus.WrapRegistererWith(prometheus.Labels{"ip_family": family.String()}, options.Metrics),
		}}
		err := checkKernel(family)
		if err == nil {
			f.Backend, err = m.open(ctx, f.Settings, options)
		}
		switch {
		case err == nil:
			opened.Families = append(opened.Families, f)
		// Going without the family would freeze its rules, so a passing fault must not cause that.
		case family == required || errors.Is(err, xtables.ErrBusy):
			opened.Close()
			return Backends{}, fmt.Errorf("cannot use %s mode: %w", m.Name, err)
		default:
			f.Log.Warn("Not forwarding one IP family", zap.Error(err))
			opened.Unsupported[family] = err
		}
	}
	if m.hostNeeds != "" {
		options.Log.Info(m.hostNeeds)
	}
	return opened, nil
}

func checkKernel(family state.Family) error {
	if _, err := os.Stat("/proc/net/if_inet6"); family == state.IPv6 && err != nil {
		return errors.New("this kernel has no IPv6")
	}
	return nil
}

// HaveRules reports whether an earlier run has left rules in any family.
func (b Backends) HaveRules(ctx context.Context) bool {
	return slices.ContainsFunc(b.Families, func(f Family) bool {
		intact, _ := f.Backend.Intact(ctx)
		return intact
	})
}

// Close leaves the kernel as it is.
func (b Backends) Close() {
	for _, f := range b.Families {
		_ = f.Backend.Close()
	}
}

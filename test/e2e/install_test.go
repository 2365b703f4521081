//go:build e2e

package e2e

import (
	"strings"
	"testing"
)

// installed returns a cluster that Helm has installed Switchyard in, with traffic under way.
func installed(t *testing.T) *cluster {
	c := withoutProxy(t)
	c.follow("install.md", "With Helm")
	c.expectRules(c.nodes, nftablesRules)
	c.startTraffic(c.nodes...)
	return c
}

func TestInstallByHelm(t *testing.T) {
	c := installed(t)
	c.replaceServers()
	c.with("NODE="+c.nodes[0]).follow("install.md", "Look at a node")
	c.stopTraffic(c.nodes...)

	c.follow("install.md", "Without kube-proxy")
	c.uninstall()
	c.expectRules(c.nodes)
}

func (c *cluster) uninstall() {
	c.t.Helper()
	must(c.t, contains(c.follow("install.md", "Uninstall"), "[ConfigMap] switchyard-rules-stay-on-nodes-until-cleaned-up"))
}

func TestInstallByManifest(t *testing.T) {
	c := withoutProxy(t)
	c.follow("install.md", "Without Helm")
	c.expectRules(c.nodes, iptablesRules)
	c.startTraffic(c.nodes...)
	c.replaceServers()
}

func TestUpgradeFromTheRelease(t *testing.T) {
	c := withoutProxy(t)
	old := newShell(t, *released).with(c.variables...).with("TAG=" + *releasedTag)
	// The release has no auto mode.
	old.run(strings.Replace(old.commands("install.md", "With Helm"), "mode=auto", "mode=nftables", 1))
	c.expectRules(c.nodes, nftablesRules)
	c.startTraffic(c.nodes...)

	c.with("OLD_TAG="+*releasedTag).follow("install.md", "Upgrade")
	c.expectVersion(*tag)
	c.replaceServers()
	if testing.Short() {
		return
	}
	c.with("REVISION=1").follow("install.md", "Undo an upgrade")
	c.expectVersion(*releasedTag)
	c.replaceServers()
}

// expectVersion waits until every replica and agent says that it is of that release.
func (c *cluster) expectVersion(version string) {
	c.t.Helper()
	want := strings.Repeat(version+" ", 2+len(c.nodes))
	eventually(c.t, func() error {
		versions, err := c.try(`switchyard status --all -o json | grep -oP '"version": *"\K[^"]*' | tr '\n' ' '`)
		if err != nil {
			return err
		}
		return contains(versions+" ", want)
	})
}

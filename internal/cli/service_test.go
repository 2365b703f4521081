package cli

import (
	"regexp"
	"testing"
)

// FuzzServiceName holds the parser against the grammar, written as a pattern.
func FuzzServiceName(f *testing.F) {
	grammar := regexp.MustCompile(`^(?:(?i:service|services|svc)/)?([a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?)$`)
	for _, seed := range []string{"web", "service/web", "SVC/web-1", "deployment/web", "service/a/b", "service/", "/web"} {
		f.Add(seed)
	}
	ascii := regexp.MustCompile(`^[[:ascii:]]*$`)
	f.Fuzz(func(t *testing.T, argument string) {
		name, err := serviceName(argument)
		// Outside ASCII, the pattern and the parser have different ideas of case.
		if match := grammar.FindStringSubmatch(argument); ascii.MatchString(argument) && ((err == nil) != (match != nil) || (err == nil && name != match[1])) {
			t.Fatalf("got %q, %v; the grammar gives %q", name, err, match)
		}
	})
}

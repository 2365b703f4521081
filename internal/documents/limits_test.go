package documents

import (
	"fmt"
	"strings"
	"testing"
)

func nested(depth int) string { return strings.Repeat("[", depth) + strings.Repeat("]", depth) }

func aliased(size, times int) string {
	return "a: &a " + strings.Repeat("x", size) + "\nb: [" + strings.Repeat("*a,", times) + "]\n"
}

// chained has anchors that each hold the one before, so many times.
func chained(anchors, times int) string {
	text := "a0: &a0 []\n"
	for i := range anchors {
		text += fmt.Sprintf("a%d: &a%[1]d [%s]\n", i+1, strings.Repeat(fmt.Sprintf("*a%d,", i), times))
	}
	return text
}

func firstError(content string) error {
	for _, err := range Read([]byte(content)) {
		if err != nil {
			return err
		}
	}
	return nil
}

func TestARefusalNamesItsLimit(t *testing.T) {
	const aliases, depth = "limit of 16 MiB", "limit of 200 levels"
	for name, c := range map[string]struct{ content, want string }{
		"a long string, aliased often":      {aliased(200_000, 20_000), aliases},
		"aliases over several documents":    {strings.Repeat(aliased(100_000, 60)+"---\n", 3), aliases},
		"aliases of aliases":                {chained(100, 9), aliases},
		"merge keys":                        {"a: &a {k: " + strings.Repeat("x", 200_000) + "}\nb: [" + strings.Repeat("{<<: *a},", 1000) + "]", aliases},
		"JSON just too deep":                {nested(maxDepth + 1), depth},
		"JSON far too deep":                 {nested(9000), depth},
		"JSON too deep for its parser":      {strings.Repeat(`{"a":`, 20_000), depth},
		"deep JSON after a sound value":     {"{}" + nested(9000), depth},
		"YAML":                              {strings.Repeat("- ", 9000) + "a", depth},
		"YAML too deep for its parser":      {"a: " + nested(20_000), depth},
		"YAML with a repeated key":          {"a: 1\na: " + nested(9000), depth},
		"YAML that is deep only by aliases": {chained(maxDepth, 1), depth},
	} {
		if err := firstError(c.content); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %.200v, want an error with %q", name, err, c.want)
		}
	}
}

func TestWhatIsWithinTheLimitsIsRead(t *testing.T) {
	for name, content := range map[string]string{
		"the greatest depth":  nested(maxDepth),
		"brackets in strings": `{"a": "\"` + strings.Repeat("[", 1000) + `\\", "b": "` + strings.Repeat("{", 1000) + `"}`,
		"many aliases":        aliased(100, 10_000),
		"no aliases":          "host: '*.example.com'\nquery: a&b\n",
	} {
		if err := firstError(content); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

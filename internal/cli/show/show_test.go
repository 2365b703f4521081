package show

import (
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"sigs.k8s.io/yaml"

	pb "github.com/switchyard-proxy/switchyard/proto/switchyard/v1"
)

const awkward = "a\x1b[2Jb\rc\nd\x7fe\u009bf\u0085g\u202eh\u2028i\t"

// filled sets every string in a message, however deep, to text.
func filled[M proto.Message](message M, text string) M {
	m := message.ProtoReflect()
	for i := range m.Descriptor().Fields().Len() {
		switch field := m.Descriptor().Fields().Get(i); {
		case field.Kind() == protoreflect.StringKind && field.IsList():
			m.Mutable(field).List().Append(protoreflect.ValueOfString(text))
		case field.Kind() == protoreflect.StringKind:
			m.Set(field, protoreflect.ValueOfString(text))
		case field.Kind() == protoreflect.MessageKind && field.IsList():
			filled(m.Mutable(field).List().AppendMutable().Message().Interface(), text)
		case field.Kind() == protoreflect.MessageKind:
			filled(m.Mutable(field).Message().Interface(), text)
		}
	}
	return message
}

func TestNoControlCharacterIsPrinted(t *testing.T) {
	late := filled(&pb.WaitResponse{StragglerCount: 1}, awkward)
	held, used := proto.CloneOf(late), proto.CloneOf(late)
	late.Hold, late.UsedBy, late.Nodes, used.Hold, used.Nodes = nil, nil, 1, nil, 1
	view, history := filled(&pb.GetSnapshotResponse{}, awkward), &pb.HistoryResponse{Entries: []*pb.HistoryEntry{
		{Kind: &pb.HistoryEntry_Change{Change: filled(&pb.ServiceChange{}, awkward)}},
		{Kind: &pb.HistoryEntry_StateChange{StateChange: filled(&pb.StateChange{}, awkward)}},
		{Kind: &pb.HistoryEntry_NodeEvent{NodeEvent: filled(&pb.NodeEvent{}, awkward)}},
	}}
	for name, verb := range map[string]func(Printer) error{
		"status": func(p Printer) error {
			return p.Status(filled(&pb.ListNodesResponse{}, awkward), Status{Details: true})
		},
		"wait":       func(p Printer) error { return p.Wait(&pb.WaitRequest{Service: awkward}, time.Second, late) },
		"wait, held": func(p Printer) error { return p.Wait(&pb.WaitRequest{}, time.Second, held) },
		"wait, used": func(p Printer) error { return p.Wait(&pb.WaitRequest{}, time.Second, used) },
		"history":    func(p Printer) error { return p.History(history) },
		"explain":    func(p Printer) error { return p.Explain(awkward, filled(&pb.ExplainResponse{}, awkward)) },
		"snapshot": func(p Printer) error {
			_, _ = p.Out.Write([]byte(SnapshotHeading(view)))
			return p.Snapshot(view)
		},
	} {
		for _, format := range Formats {
			var out strings.Builder
			if err := verb(Printer{Out: &out, Format: Format(format)}); err != nil {
				t.Fatalf("%s as %s: %v", name, format, err)
			}
			if got := out.String(); strings.ContainsAny(got, "\x1b\r\x7f\u009b\u0085\u202e\u2028\t") || strings.Contains(got, "c\nd") || !strings.Contains(got, `[2Jb\rc\nd`) {
				t.Errorf("%s as %s: want the text, with escapes; got %q", name, format, got)
			}
		}
	}
}

func TestDataFormatsLoseNothing(t *testing.T) {
	for _, text := range []string{awkward, "no", "1e3", "0123", "null", ":30000", "[fd00::1]:80", "a: b # c", "", "día 🚂"} {
		for _, format := range []Format{JSON, YAML} {
			want, got := filled(&pb.ListNodesResponse{}, text), &pb.ListNodesResponse{}
			var out strings.Builder
			err := Printer{Out: &out, Format: format}.Status(want, Status{})
			document := []byte(out.String())
			if err == nil && format == YAML {
				document, err = yaml.YAMLToJSON(document)
			}
			if err == nil {
				err = protojson.Unmarshal(document, got)
			}
			if err != nil || !proto.Equal(want, got) {
				t.Errorf("%q does not survive %s (%v):\n%s", text, format, err, out.String())
			}
		}
	}
}

func TestColourChangesNoLayout(t *testing.T) {
	fleet := filled(&pb.ListNodesResponse{}, "text")
	var plain, coloured strings.Builder
	for out, colour := range map[*strings.Builder]bool{&plain: false, &coloured: true} {
		if err := (Printer{Out: out, Format: Table, Colour: colour}).Status(fleet, Status{}); err != nil {
			t.Fatal(err)
		}
	}
	if coloured.String() == plain.String() || styles.ReplaceAllString(coloured.String(), "") != plain.String() {
		t.Errorf("with colour:\n%s\nwithout:\n%s", &coloured, &plain)
	}
}

package show

import (
	"fmt"
	"strconv"
	"strings"
	"unicode"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// isControl reports whether a character can move a terminal's cursor, give it
// orders, or reorder the text around it.
func isControl(r rune) bool {
	return unicode.IsControl(r) || (r > unicode.MaxLatin1 && unicode.In(r, unicode.Bidi_Control, unicode.Zl, unicode.Zp))
}

// replace spells out the control characters, and repairs invalid UTF-8.
func replace(text string, spell func(rune) string) string {
	if text = strings.ToValidUTF8(text, string(unicode.ReplacementChar)); !strings.ContainsFunc(text, isControl) {
		return text
	}
	var out strings.Builder
	for _, r := range text {
		if isControl(r) {
			out.WriteString(spell(r))
		} else {
			out.WriteRune(r)
		}
	}
	return out.String()
}

// Text returns one line that is safe to print, with escapes such as \n and \x1b
// in place of control characters.
func Text(text string) string {
	return replace(text, func(r rune) string { return strings.Trim(strconv.QuoteRuneToASCII(r), "'") })
}

// escapeQuoted is for JSON and YAML in which such characters, newlines apart,
// occur only between double quotes. Their encoders let some of them through.
func escapeQuoted(document string) string {
	return replace(document, func(r rune) string {
		if r == '\n' {
			return "\n"
		}
		return fmt.Sprintf(`\u%04x`, r)
	})
}

// scrubbed returns a copy in which every string has been through Text, so that
// no code that lays text out has to remember to.
func scrubbed[M proto.Message](message M) M {
	message = proto.CloneOf(message)
	scrub(message.ProtoReflect())
	return message
}

func scrub(message protoreflect.Message) {
	clean := func(value protoreflect.Value) protoreflect.Value {
		switch v := value.Interface().(type) {
		case string:
			return protoreflect.ValueOfString(Text(v))
		case protoreflect.Message:
			scrub(v)
		}
		return value
	}
	for field, value := range message.Range {
		if !field.IsList() {
			message.Set(field, clean(value))
			continue
		}
		for i := range value.List().Len() {
			value.List().Set(i, clean(value.List().Get(i)))
		}
	}
}

package sqltext

import "regexp"

var quotedForNoReason = regexp.MustCompile(`(^|\.)"(text|bpchar|name|citext|date|oid)"(\[\])?$`)

// TypeName takes what format_type gave, and drops the quotes that quote_all_identifiers puts on the types that we know by name.
func TypeName(formatted string) string {
	return quotedForNoReason.ReplaceAllString(formatted, "$1$2$3")
}

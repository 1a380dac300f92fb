package harness

import "os"

// Awkward says that PGSLOTS_TEST_AWKWARD is set. Every server that the tests start then has AwkwardSettings.
var Awkward = os.Getenv("PGSLOTS_TEST_AWKWARD") != ""

// AwkwardSettings change how the server reads and prints text. Nothing of ours may depend on them.
var AwkwardSettings = []string{
	"standard_conforming_strings=off", "backslash_quote=off", "array_nulls=off", "transform_null_equals=on", "xmloption=document",
	"plpgsql.variable_conflict=use_variable", "plpgsql.extra_errors=all",
	"quote_all_identifiers=on", "DateStyle=SQL,DMY", "IntervalStyle=sql_standard", "TimeZone=Asia/Kathmandu",
	"timezone_abbreviations=India", "extra_float_digits=-15", "bytea_output=escape", "xmlbinary=hex", "client_encoding=LATIN1",
}

package sqltext

// FormatNames are the settings that change how values are printed. FormatValues give PostgreSQL's default formats, in which
// a value reads back as itself.
var (
	FormatNames  = []string{"datestyle", "intervalstyle", "extra_float_digits", "bytea_output"}
	FormatValues = []string{"ISO", "postgres", "1", "hex"}
)

// DefaultFormats gives statements that set those until the transaction ends. They take no snapshot.
func DefaultFormats() (statements []string) {
	for i, name := range FormatNames {
		statements = append(statements, "SET LOCAL "+name+" = "+FormatValues[i])
	}
	return statements
}

package harness

// LooseCollations creates the collations any_case and any_accent, and reports whether they are nondeterministic. A server
// that was built without ICU has no such thing, and gets copies of "C".
func (db *DB) LooseCollations() bool {
	db.T.Helper()
	if !Value[bool](db.Admin, "SELECT EXISTS (SELECT FROM pg_collation WHERE collprovider = 'i' AND collname = 'und-x-icu')") {
		db.Admin.Exec(`CREATE COLLATION any_case FROM "C"; CREATE COLLATION any_accent FROM "C"`)
		return false
	}
	db.Admin.Exec(`CREATE COLLATION any_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
		CREATE COLLATION any_accent (provider = icu, locale = 'und-u-ks-level1', deterministic = false)`)
	return true
}

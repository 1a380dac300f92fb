package sqlscan

import "strings"

// catalogs are PostgreSQL's own tables and views, from version 14 on, without "pg_". The prefix alone would not do:
// applications have tables such as pg_search_documents. pg_largeobject is left out, since it holds users' data.
var catalogs = set(`aggregate aios am amop amproc attrdef attribute auth_members authid available_extension_versions
	available_extensions backend_memory_contexts cast class collation config constraint conversion cursors database db_role_setting
	default_acl depend description enum event_trigger extension file_settings foreign_data_wrapper foreign_server foreign_table group
	hba_file_rules ident_file_mappings index indexes inherits init_privs language largeobject_metadata locks matviews namespace opclass
	operator opfamily parameter_acl partitioned_table policies policy prepared_statements prepared_xacts proc publication
	publication_namespace publication_rel publication_tables range replication_origin replication_origin_status replication_slots
	rewrite roles rules seclabel seclabels sequence sequences settings shadow shdepend shdescription shmem_allocations
	shmem_allocations_numa shseclabel statistic statistic_ext statistic_ext_data stats stats_ext stats_ext_exprs subscription
	subscription_rel tables tablespace timezone_abbrevs timezone_names transform trigger ts_config ts_config_map ts_dict ts_parser
	ts_template type user user_mapping user_mappings views wait_events`)

func isCatalog(schema, name string) bool {
	switch schema {
	case "information_schema":
		return true
	case "pgslots":
		return !strings.HasPrefix(name, "_")
	case "", "pg_catalog":
		name, prefixed := strings.CutPrefix(name, "pg_")
		return prefixed && (catalogs[name] || strings.HasPrefix(name, "stat_") || strings.HasPrefix(name, "statio_"))
	}
	return false
}

// functionKind is a set of bits. A function that is work has none.
type functionKind uint8

const (
	cheap functionKind = 1 << iota
	// measuring functions look at files, and can be slow.
	measuring
	// generating functions make rows, which is harmless only as part of a look at the catalogs.
	generating
	lettingGo
	// asking functions are how a client takes a slot for itself.
	asking
)

var functions = func() map[string]functionKind {
	kinds := map[string]functionKind{}
	for kind, names := range map[functionKind]string{
		generating: "generate_series",
		measuring:  "pg_database_size pg_indexes_size pg_relation_size pg_table_size pg_tablespace_size pg_total_relation_size",
		lettingGo: `pg_advisory_unlock pg_advisory_unlock_shared pg_advisory_unlock_all pg_cancel_backend pg_terminate_backend
			pg_replication_origin_session_reset pg_wal_replay_resume`,
		cheap: `version current_database current_schema current_schemas getdatabaseencoding inet_client_addr inet_client_port
			inet_server_addr inet_server_port pg_backend_pid pg_blocking_pids pg_client_encoding pg_is_in_recovery pg_my_temp_schema
			pg_is_other_temp_schema pg_postmaster_start_time pg_listening_channels pg_show_all_settings clock_timestamp statement_timestamp
			pg_last_wal_receive_lsn pg_last_wal_replay_lsn pg_last_xact_replay_timestamp pg_current_wal_lsn pg_wal_lsn_diff
			pg_is_wal_replay_paused set_config current_setting now transaction_timestamp age

			acldefault aclexplode col_description format_type obj_description oidvectortypes shobj_description pg_char_to_encoding
			pg_column_is_updatable pg_describe_object pg_encoding_max_length pg_encoding_to_char pg_has_role pg_identify_object
			pg_index_column_has_property pg_index_has_property pg_indexam_has_property pg_options_to_table pg_partition_ancestors
			pg_partition_root pg_partition_tree pg_relation_filenode pg_relation_filepath pg_relation_is_publishable
			pg_relation_is_updatable pg_size_pretty pg_tablespace_location pg_typeof to_regclass to_regcollation to_regnamespace
			to_regoper to_regoperator to_regproc to_regprocedure to_regrole to_regtype has_any_column_privilege has_column_privilege
			has_database_privilege has_foreign_data_wrapper_privilege has_function_privilege has_language_privilege
			has_parameter_privilege has_schema_privilege has_sequence_privilege has_server_privilege has_table_privilege
			has_tablespace_privilege has_type_privilege

			array_agg avg bool_and bool_or count dense_rank every json_agg json_object_agg jsonb_agg jsonb_object_agg max min rank
			row_number string_agg sum

			abs array_append array_cat array_length array_lower array_position array_remove array_to_json array_to_string array_upper
			bit_length btrim cardinality ceil char_length chr concat concat_ws date_part date_trunc decode encode floor format
			generate_subscripts hashtext hashtextextended int2 int4 int8 json_build_array json_build_object
			jsonb_build_array jsonb_build_object left length lower ltrim md5 name octet_length oid quote_ident quote_literal
			quote_nullable regexp_match regexp_replace replace right round row_to_json rtrim split_part starts_with string_to_array
			strpos substr substring text to_char to_json to_jsonb translate unnest upper`,
	} {
		for name := range set(names) {
			kinds[name] = kind
		}
	}
	return kinds
}()

var ownFunctions = map[string]functionKind{
	"is_enabled": cheap, "slot_release": lettingGo, "slot_unreserve": lettingGo, "resume_queue": lettingGo, "current_queue": cheap,
	"slot_acquire": asking, "slot_try_acquire": asking, "slot_wait": asking, "prepare_wait": asking, "keep_place": asking,
	"slot_reserve": asking, "slot_adopt": asking, "_hold_all": asking, "slot_bounds": asking,
}

func kindOfFunction(schema, name string) functionKind {
	switch builtIn := schema == "" || schema == "pg_catalog"; {
	case schema == "pgslots", (schema == "" || schema == "public") && (name == "slot_acquire" || name == "slot_try_acquire"):
		return ownFunctions[name]
	case schema == "information_schema", builtIn && (strings.HasPrefix(name, "pg_get_") || strings.HasPrefix(name, "pg_stat_get_") ||
		strings.HasPrefix(name, "pg_") && strings.HasSuffix(name, "_is_visible")):
		return cheap
	case builtIn:
		return functions[name]
	}
	return 0
}

var (
	// syntax has the words that a bracket can follow without being a call.
	syntax = set(`all and any array as between by case cast char character coalesce decimal distinct else exists extract filter from
		greatest ilike in least like materialized not nullif numeric on operator or over overlay position row some substring then
		timestamp trim using values varchar varying when`)
	afterRelations = set("where group having window order limit offset fetch union intersect except")
	writing        = set("insert update delete merge into")
	// arrayBounds keep a generate_series() short.
	arrayBounds = set("array_length array_upper cardinality indnatts indnkeyatts")
)

import com.zaxxer.hikari.HikariDataSource;
import java.sql.*;

/** Opens a pool and reads metadata, which need no slot, and prints the errors of work. */
class Browse {
    static int count(ResultSet rows) throws SQLException {
        int count = 0;
        while (rows.next()) count++;
        return count;
    }

    static void look(Connection conn) throws SQLException {
        var about = conn.getMetaData();
        about.getSQLKeywords();
        about.getMaxColumnNameLength();
        about.getMaxColumnsInIndex();
        about.getDefaultTransactionIsolation();
        conn.getSchema();
        for (var rows : new ResultSet[] {
            about.getCatalogs(), about.getSchemas(), about.getTables(null, "public", "%", null), about.getTypeInfo(),
            about.getIndexInfo(null, null, "widgets", false, false), about.getImportedKeys(null, null, "widgets"),
            about.getExportedKeys(null, null, "owners"), about.getTablePrivileges(null, null, "widgets"),
            about.getColumnPrivileges(null, null, "widgets", "%"), about.getBestRowIdentifier(null, null, "widgets", 0, true),
            about.getFunctions(null, "public", "%"), about.getFunctionColumns(null, "public", "%", "%"),
            about.getProcedures(null, "public", "%"), about.getProcedureColumns(null, "public", "%", "%"), about.getUDTs(null, "public", "%", null),
        }) count(rows);
        try (var statement = conn.prepareStatement("SELECT * FROM widgets WHERE id = ?")) {
            statement.getParameterMetaData();
            statement.getMetaData().isAutoIncrement(1);
        }
        System.out.println(count(about.getColumns(null, null, "widgets", "%")) + " columns, " + count(about.getPrimaryKeys(null, null, "widgets")) + " key");
    }

    static void work(Connection conn) {
        try (var statement = conn.createStatement()) {
            statement.execute("TABLE widgets");
        } catch (SQLException error) {
            System.out.println(error.getSQLState());
        }
    }

    public static void main(String[] args) throws Exception {
        var env = System.getenv();
        try (var pool = new HikariDataSource()) {
            pool.setJdbcUrl("jdbc:postgresql://" + env.get("PGHOST") + ":" + env.get("PGPORT") + "/" + env.get("PGDATABASE"));
            pool.setUsername(env.get("PGUSER"));
            pool.setPassword(env.get("PGPASSWORD"));
            pool.setMaximumPoolSize(2);
            pool.setConnectionTestQuery("SELECT 1");
            pool.setSchema("public");
            try (var conn = pool.getConnection()) {
                conn.setAutoCommit(false);
                look(conn);
                work(conn);
            }
            try (var conn = pool.getConnection()) {
                work(conn);
            }
        }
    }
}

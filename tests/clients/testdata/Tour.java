import java.io.*;
import java.sql.*;
import java.util.*;
import java.util.concurrent.*;
import org.postgresql.PGConnection;

/** Prints what JDBC sees. With a queue and the server's own address, prints what it sees of refusals. */
class Tour {
    static final Map<String, String> env = System.getenv();
    static final String address = env.get("PGHOST") + ":" + env.get("PGPORT");

    static Connection connect(String address) throws SQLException {
        return DriverManager.getConnection("jdbc:postgresql://" + address + "/" + env.get("PGDATABASE"), env.get("PGUSER"), env.get("PGPASSWORD"));
    }

    static void attempt(Statement statement, String sql) {
        try (var rows = statement.executeQuery(sql)) {
            rows.next();
            System.out.println(rows.getString(1));
        } catch (SQLException error) {
            System.out.println(error.getSQLState());
        }
    }

    static void call(Connection admin, String sql, String queue) throws SQLException {
        try (var statement = admin.prepareStatement(sql)) {
            statement.setString(1, queue);
            statement.execute();
        }
    }

    static void refusals(String queue, String server) throws SQLException {
        try (var admin = connect(server); var conn = connect(address); var statement = conn.createStatement()) {
            call(admin, "SELECT pgslots.pause_queue(?, true)", queue);
            attempt(statement, "SELECT work()");
            if (!conn.isValid(10)) throw new AssertionError("a health check was refused");
            conn.setAutoCommit(false);
            attempt(statement, "SELECT work()");
            attempt(statement, "SELECT work()");
            conn.rollback();
            call(admin, "SELECT pgslots.resume_queue(?)", queue);
            attempt(statement, "SELECT work()");
        }
    }

    static Void work(boolean autocommit, CyclicBarrier together) throws Exception {
        try (var conn = connect(address); var statement = conn.prepareStatement("SELECT work()")) {
            conn.setAutoCommit(autocommit);
            together.await();
            for (int i = 0; i < 8; i++) { // Past the number at which it prepares.
                statement.execute();
                if (!autocommit) conn.commit();
            }
        }
        return null;
    }

    static void tour() throws Exception {
        try (var conn = connect(address); var statement = conn.createStatement()) {
            var pg = conn.unwrap(PGConnection.class);
            statement.execute("CREATE TEMP TABLE t (id integer PRIMARY KEY); LISTEN news");
            pg.getCopyAPI().copyIn("COPY t FROM STDIN", new StringReader("1\n2\n"));
            System.out.println("copied " + pg.getCopyAPI().copyOut("COPY t TO STDOUT", new StringWriter()));
            conn.setAutoCommit(false);
            attempt(statement, "INSERT INTO t VALUES (1)");
            attempt(statement, "SELECT 1");
            conn.rollback();
            try (var insert = conn.prepareStatement("INSERT INTO t VALUES (?)")) {
                for (int i = 3; i <= 10; i++) {
                    insert.setInt(1, i);
                    insert.addBatch();
                }
                insert.executeBatch();
            }
            statement.setFetchSize(3);
            int sum = 0;
            for (var rows = statement.executeQuery("TABLE t"); rows.next(); ) sum += rows.getInt(1);
            System.out.println("sum " + sum);
            statement.execute("NOTIFY news, 'hello'");
            conn.setAutoCommit(true);
            System.out.println("heard " + pg.getNotifications(10000)[0].getParameter());
            statement.setQueryTimeout(1);
            attempt(statement, "SELECT pg_sleep(60)");
        }
        var pool = Executors.newFixedThreadPool(6);
        var together = new CyclicBarrier(6);
        var workers = new ArrayList<Future<Void>>();
        for (int i = 0; i < 6; i++) {
            boolean autocommit = i % 2 == 0;
            workers.add(pool.submit(() -> work(autocommit, together)));
        }
        pool.shutdown();
        for (var worker : workers) worker.get();
    }

    public static void main(String[] args) throws Exception {
        if (args.length > 0) refusals(args[0], args[1]);
        else tour();
    }
}

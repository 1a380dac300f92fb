class Retry {
    public static void main(String[] args) throws Exception {
        Report.main(args);
        var lines = new java.io.BufferedReader(new java.io.InputStreamReader(System.in)).lines().iterator();
        var conn = Report.connect();
        while (lines.hasNext()) {
            lines.next();
            try {
                if (conn.isClosed()) {
                    conn = Report.connect();
                }
                Report.withSlot(conn, "acme", statement -> {
                    statement.execute("INSERT INTO visits DEFAULT VALUES");
                    System.out.println("holding");
                    return lines.next();
                });
                System.out.println("stored");
            } catch (SQLException error) {
                System.out.println("failed: " + error.getMessage().replace('\n', ' '));
            }
        }
    }
}


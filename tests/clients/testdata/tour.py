"""Prints what psycopg sees. With a queue and the server's own address, prints what it sees of refusals."""
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg


def attempt(conn, sql):
    try:
        print(conn.execute(sql).fetchone()[0])
    except psycopg.Error as error:
        print(error.sqlstate)


def refusals(queue, server):
    host, port = server.split(":")
    with psycopg.connect(host=host, port=port, autocommit=True) as admin, psycopg.connect(autocommit=True) as conn:
        admin.execute("SELECT pgslots.pause_queue(%s, true)", [queue])
        attempt(conn, "SELECT work()")
        conn.autocommit = False
        attempt(conn, "SELECT work()")
        conn.rollback()
        admin.execute("SELECT pgslots.resume_queue(%s)", [queue])
        attempt(conn, "SELECT work()")


def work(worker, together):
    with psycopg.connect(autocommit=worker % 2 == 0) as conn:
        together.wait()
        for _ in range(8):  # Past the number at which it prepares.
            conn.execute("SELECT work()")
            conn.commit()


def tour():
    with psycopg.connect() as conn:
        conn.execute("CREATE TEMP TABLE t (id integer PRIMARY KEY); LISTEN news")
        with conn.cursor().copy("COPY t FROM STDIN") as copy:
            copy.write("1\n2\n")
        conn.commit()
        with conn.cursor().copy("COPY t TO STDOUT") as copy:
            print("copied", len(list(copy)))
        attempt(conn, "INSERT INTO t VALUES (1)")
        attempt(conn, "SELECT 1")
        conn.rollback()
        with conn.pipeline():
            for i in range(3, 11):
                conn.execute("INSERT INTO t VALUES (%s)", [i])
                conn.commit()
        with conn.cursor(name="paged") as cursor:
            cursor.itersize = 3
            print("sum", sum(row[0] for row in cursor.execute("TABLE t")))
        conn.add_notify_handler(lambda note: print("heard", note.payload))
        conn.execute("NOTIFY news, 'hello'")
        conn.commit()
        conn.add_notice_handler(lambda _: conn.cancel())
        attempt(conn, "DO $$BEGIN RAISE NOTICE 'asleep'; PERFORM pg_sleep(60); END$$")
        conn.rollback()
    together = threading.Barrier(6)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda worker: work(worker, together), range(6)))


if sys.argv[1:]:
    refusals(*sys.argv[1:])
else:
    tour()

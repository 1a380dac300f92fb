
import sys

def hold():
    print("holding", flush=True)
    input()

while sys.stdin.readline():
    try:
        if conn.closed:
            conn = psycopg.connect(autocommit=True)
        with slot(conn, "acme"):
            conn.execute("INSERT INTO visits DEFAULT VALUES")
            hold()
        print("stored", flush=True)
    except Exception as error:
        print("failed:", repr(error), flush=True)


import sys

def hold():
    print("holding", flush=True)
    input()

while sys.stdin.readline():
    try:
        with slot("acme"):
            connection.cursor().execute("INSERT INTO visits DEFAULT VALUES")
            hold()
        print("stored", flush=True)
    except Exception as error:
        print("failed:", repr(error), flush=True)

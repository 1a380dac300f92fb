
import sys

# The first attempts are on one Connection, and the same steps follow on one Session.
user = engine.connect()
for line in sys.stdin:
    if line == "switch\n":
        user.close()
        user = Session(engine)
        continue
    try:
        try:
            user.execute(text("INSERT INTO visits DEFAULT VALUES"))
        except DBAPIError as error:
            try:
                user.commit()
            except Exception:
                raise error
            sys.exit("commit() returned after a failure")
        print("holding", flush=True)
        input()
        user.commit()
        print("stored", flush=True)
    except DBAPIError as error:
        user.rollback()
        print("failed:", repr(error), flush=True)

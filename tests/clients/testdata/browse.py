"""Does what needs no slot, and prints the errors of what does. With an argument, loses its queue while a pool's connection is out."""
import asyncio
import os
import pty
import select
import sys

import asyncpg
import sqlalchemy


def with_sqlalchemy():
    engine = sqlalchemy.create_engine("postgresql://", pool_pre_ping=True)
    for _ in range(2):
        columns = [column.name for column in sqlalchemy.Table("widgets", sqlalchemy.MetaData(), autoload_with=engine).columns]
    try:
        engine.connect().exec_driver_sql("TABLE widgets")
    except sqlalchemy.exc.DBAPIError as error:
        print("sqlalchemy", columns, error.orig.pgcode)


async def refusal(work):
    try:
        await work
    except asyncpg.PostgresError as error:
        return error.sqlstate


async def in_transaction(conn):
    async with conn.transaction():
        await conn.execute("INSERT INTO widgets VALUES ($1)", 1)


async def with_asyncpg():
    async with asyncpg.create_pool(min_size=1, max_size=1) as pool:
        async with pool.acquire() as conn:
            statement = await conn.prepare("SELECT moods FROM widgets")
            print("asyncpg", statement.get_attributes()[0].type.name, await refusal(statement.fetch()), await refusal(in_transaction(conn)), end=" ")
        print(await pool.fetchval("SELECT count(*) FROM pgslots.tickets"))


async def reset():
    async with asyncpg.create_pool(min_size=2, max_size=2) as pool:
        async with pool.acquire() as conn:
            await conn.prepare("TABLE widgets")
            print(await pool.fetchval("SELECT count(*) - 1 FROM pgslots.tickets"), "tickets")
        print(await pool.execute("SELECT pgslots.set_role_limit(current_user, 0)"))


def with_tab_completion():
    pid, terminal = pty.fork()
    if pid == 0:
        os.execvpe("psql", ["psql", "-X"], {**os.environ, "TERM": "dumb", "PSQL_HISTORY": os.devnull})
    for typed, awaited in [(b"", b"=>"), (b"SELECT * FROM sho\t", b"wn"), (b"\x15UPDATE widgets SET moo\t", b"ds"), (b"\x15SET work_m\t", b"em")]:
        os.write(terminal, typed)
        seen = b""
        while awaited not in seen:
            assert select.select([terminal], [], [], 20)[0], seen
            seen += os.read(terminal, 1000)
    os.close(terminal)
    os.waitpid(pid, 0)
    print("completed")


if sys.argv[1:]:
    asyncio.run(reset())
else:
    with_sqlalchemy()
    asyncio.run(with_asyncpg())
    with_tab_completion()

package demo

const customers = 20_000

const createShop = `
CREATE TABLE customers (id integer PRIMARY KEY, region integer NOT NULL, visits integer NOT NULL DEFAULT 0);
CREATE TABLE orders (id integer PRIMARY KEY, customer_id integer NOT NULL, placed date NOT NULL, total numeric(8, 2) NOT NULL);
INSERT INTO customers SELECT n, n % 12 FROM generate_series(1, 20000) n;
INSERT INTO orders SELECT n, 1 + n::bigint * 7919 % 20000, date '2024-01-01' + n % 730, n % 9973 / 20.0
FROM generate_series(1, 200000) n;
CREATE INDEX ON orders (customer_id);
ANALYZE customers, orders`

// A page view: count the visit, and show the customer's latest orders.
const (
	countVisit   = `UPDATE customers SET visits = visits + 1 WHERE id = $1`
	latestOrders = `SELECT id, placed, total FROM orders WHERE customer_id = $1 ORDER BY placed DESC LIMIT 5`
)

const revenueReport = `
SELECT c.region, date_trunc('month', o.placed::timestamp) AS month, sum(o.total), avg(o.total), count(*)
FROM orders o JOIN customers c ON c.id = o.customer_id
GROUP BY 1, 2 ORDER BY 3 DESC`

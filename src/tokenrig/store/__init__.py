"""The database (SQLite or PostgreSQL): its tables, its migrations, and the queries on them."""

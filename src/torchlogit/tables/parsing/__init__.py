"""Parse raw cells into typed columns, and record how in a schema."""

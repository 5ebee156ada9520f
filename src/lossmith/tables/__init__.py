"""Tables: reading, typed columns and batches of rows."""

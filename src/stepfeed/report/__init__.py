"""Looks at data and runs for people: what `check`, `explain`, `report` and `init` show."""

"""Sources, the ledger, cleaned documents and memberships, in SQL. An index can be rebuilt from this alone."""

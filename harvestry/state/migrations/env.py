from alembic import context

# The caller's transaction holds the write lock, so a migration happens once, and whole or not at all.
context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()

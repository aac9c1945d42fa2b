"""Run folders: layout, identity, lock and metric log. No torch."""

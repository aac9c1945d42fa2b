"""The schema, told to people and their tools: editors, shells and the manual."""

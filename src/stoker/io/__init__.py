"""Files: the formats that users bring, and writes that survive a kill."""

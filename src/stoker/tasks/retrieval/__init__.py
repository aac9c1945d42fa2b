"""Cross-modal retrieval: two views of each item, embedded so that pairs lie close."""

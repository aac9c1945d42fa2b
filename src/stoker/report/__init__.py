"""What runs came to: statistics, tables and the HTML page. No torch."""

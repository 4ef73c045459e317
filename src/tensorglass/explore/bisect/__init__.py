"""`bisect`: finding the pass, rule or kernel that changes a result."""

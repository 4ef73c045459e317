"""`check_rule`: holding a rewrite rule to its label."""

"""What a claim calls: compare, judge, diagnose."""

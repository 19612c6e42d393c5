"""`stepfeed regenerate`: replaces the answers of chats with a teacher's own."""

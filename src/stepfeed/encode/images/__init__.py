"""Images in records: where they are, how many tokens each stands for, and their pixels."""

"""Update rules. Each says what it keeps, and how it moves a weight."""

"""What people read: HTML pages, figures and tables, in which a user's text stays text."""

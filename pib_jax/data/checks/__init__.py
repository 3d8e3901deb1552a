"""What is wrong with a data set: unreadable files, copies, groups and odd pixels."""

# No teacher.
{}

# A folder that am.dump_teacher has written.
dump: ???

add_executable(test_mpi test_mpi.c)
target_link_libraries(test_mpi PRIVATE moekit_mpi_objects test_support)
target_include_directories(test_mpi PRIVATE ../c)

add_subdirectory(structured)
add_subdirectory(general)

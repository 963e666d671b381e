# A user's project in one language, LANGUAGE. It uses the checkout in SPMUL_SOURCE, or else an installed spmul.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES ${LANGUAGE})

if(SPMUL_SOURCE)
  add_subdirectory(${SPMUL_SOURCE} spmul)
else()
  find_package(spmul 0.1 REQUIRED)
endif()

add_executable(consumer main.$<IF:$<STREQUAL:${LANGUAGE},C>,c,cpp>)
target_link_libraries(consumer PRIVATE spmul::spmul)

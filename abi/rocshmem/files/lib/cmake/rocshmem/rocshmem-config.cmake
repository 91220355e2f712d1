include("${CMAKE_CURRENT_LIST_DIR}/../../../../cmake/allfold/allfold-config.cmake")

if(NOT TARGET roc::rocshmem)
  add_library(roc::rocshmem INTERFACE IMPORTED)
  set_target_properties(roc::rocshmem PROPERTIES INTERFACE_LINK_LIBRARIES allfold::rocshmem)
endif()

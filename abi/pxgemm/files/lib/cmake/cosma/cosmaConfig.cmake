# COSMA's targets, for its C interface and its p?gemm. The program links MPI and ScaLAPACK itself.
include("${CMAKE_CURRENT_LIST_DIR}/../../../../cmake/allfold/allfold-config.cmake")

foreach(_name cosma cosma_pxgemm cosma_prefixed_pxgemm)
  if(NOT TARGET cosma::${_name})
    add_library(cosma::${_name} INTERFACE IMPORTED)
    set_target_properties(cosma::${_name} PROPERTIES INTERFACE_LINK_LIBRARIES allfold::pxgemm)
  endif()
endforeach()

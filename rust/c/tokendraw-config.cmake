# For find_package(tokendraw). It defines tokendraw::static and tokendraw::shared.
if(TARGET tokendraw::static)
    return()
endif()
get_filename_component(tokendraw_PREFIX "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(tokendraw::static STATIC IMPORTED)
set_target_properties(tokendraw::static PROPERTIES
    IMPORTED_LOCATION "${tokendraw_PREFIX}/lib/libtokendraw.a"
    INTERFACE_INCLUDE_DIRECTORIES "${tokendraw_PREFIX}/include"
    INTERFACE_LINK_LIBRARIES "-lpthread;-ldl;-lm")

add_library(tokendraw::shared SHARED IMPORTED)
set_target_properties(tokendraw::shared PROPERTIES
    IMPORTED_LOCATION "${tokendraw_PREFIX}/lib/libtokendraw.so"
    INTERFACE_INCLUDE_DIRECTORIES "${tokendraw_PREFIX}/include")

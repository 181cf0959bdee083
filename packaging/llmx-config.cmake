# find_package(llmx) gives those that were installed of llmx::cpu and llmx::cuda, for the norms, and of llmx::model_cpu
# and llmx::model_cuda. Each may be asked for as a component.

# The real path, since /lib is often a link to /usr/lib.
get_filename_component(_llmx_here "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_llmx_prefix "${_llmx_here}/../../.." ABSOLUTE)
foreach(_llmx_back_end cpu cuda model_cpu model_cuda)
  set(_llmx_library "${_llmx_prefix}/lib/libllmx_${_llmx_back_end}.so")
  if(EXISTS "${_llmx_library}" AND NOT TARGET llmx::${_llmx_back_end})
    add_library(llmx::${_llmx_back_end} SHARED IMPORTED)
    set_target_properties(llmx::${_llmx_back_end} PROPERTIES
      IMPORTED_LOCATION "${_llmx_library}"
      INTERFACE_INCLUDE_DIRECTORIES "${_llmx_prefix}/include")
  endif()
endforeach()

foreach(_llmx_back_end IN LISTS llmx_FIND_COMPONENTS)
  if(TARGET llmx::${_llmx_back_end})
    set(llmx_${_llmx_back_end}_FOUND TRUE)
  elseif(llmx_FIND_REQUIRED_${_llmx_back_end})
    set(llmx_FOUND FALSE)
    set(llmx_NOT_FOUND_MESSAGE "this llmx was built without ${_llmx_back_end}")
  endif()
endforeach()

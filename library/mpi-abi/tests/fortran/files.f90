! MPI-IO from mpi_f08: names, views, sections and a data representation with Fortran's callbacks.
module representation
  use, intrinsic :: iso_c_binding, only: c_ptr, c_f_pointer
  use mpi_f08
  implicit none
contains
  ! The file holds each integer plus the extra state.
  subroutine on_write(userbuf, datatype, count, filebuf, position, extra_state, ierror)
    type(c_ptr), value :: userbuf, filebuf
    type(MPI_Datatype) :: datatype
    integer :: count, ierror
    integer(MPI_OFFSET_KIND) :: position
    integer(MPI_ADDRESS_KIND) :: extra_state
    integer, pointer :: memory(:), file(:)
    call c_f_pointer(userbuf, memory, [position + count])
    call c_f_pointer(filebuf, file, [count])
    file = memory(position + 1:) + int(extra_state)
    ierror = merge(MPI_SUCCESS, MPI_ERR_TYPE, datatype == MPI_INTEGER)
  end subroutine

  subroutine file_extent(datatype, extent, extra_state, ierror)
    type(MPI_Datatype) :: datatype
    integer(MPI_ADDRESS_KIND) :: extent, extra_state
    integer :: ierror
    extent = 4
    ierror = merge(MPI_SUCCESS, MPI_ERR_TYPE, datatype == MPI_INTEGER .and. extra_state == 100)
  end subroutine
end module

program files
  use representation
  implicit none
  type(MPI_File) :: file
  type(MPI_Datatype) :: etype, filetype
  integer, asynchronous :: table(2, 3)
  type, bind(c) :: record
    integer :: id
    real :: mass
  end type
  type(record) :: records(3)
  integer :: rank, code, class
  integer(MPI_OFFSET_KIND) :: start
  character(4096) :: path
  character(MPI_MAX_DATAREP_STRING) :: name

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call get_command_argument(0, path)
  path = trim(path) // '.data'
  call MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL)
  call MPI_Register_datarep('shifted', MPI_CONVERSION_FN_NULL, on_write, file_extent, 100_MPI_ADDRESS_KIND)
  call MPI_File_open(MPI_COMM_WORLD, path, MPI_MODE_CREATE + MPI_MODE_RDWR + MPI_MODE_DELETE_ON_CLOSE, &
                     MPI_INFO_NULL, file)
  call MPI_File_set_view(file, 12_MPI_OFFSET_KIND * rank, MPI_INTEGER, MPI_INTEGER, 'shifted ', MPI_INFO_NULL)
  call MPI_File_get_view(file, start, etype, filetype, name)
  call check(name == 'shifted' .and. etype == MPI_INTEGER .and. start == 12 * rank, 'a view')
  call MPI_File_write_all(file, [1, 2, rank], 3, MPI_INTEGER, MPI_STATUS_IGNORE)
  table = 0
  call MPI_File_read_at_all_begin(file, 0_MPI_OFFSET_KIND, table(2, :), 3, MPI_INTEGER)
  call MPI_File_read_at_all_end(file, table(2, :), MPI_STATUS_IGNORE)
  call check(all(table(2, :) == [101, 102, 100 + rank]) .and. all(table(1, :) == 0), 'a split read into a section')

  call MPI_File_set_view(file, 16_MPI_OFFSET_KIND * rank, MPI_BYTE, MPI_BYTE, 'external32', MPI_INFO_NULL)
  call MPI_Type_create_struct(2, [1, 1], [0_MPI_ADDRESS_KIND, 4_MPI_ADDRESS_KIND], [MPI_INTEGER, MPI_REAL], filetype)
  call MPI_Type_commit(filetype)
  records = [record(7, 1.5), record(0, 0), record(rank, 2.5)]
  call MPI_File_write_at_all(file, 0_MPI_OFFSET_KIND, records(1:3:2), 2, filetype, MPI_STATUS_IGNORE)
  records = record(-1, -1)
  call MPI_File_read_at_all(file, 0_MPI_OFFSET_KIND, records, 2, filetype, MPI_STATUS_IGNORE)
  call check(all(records%id == [7, rank, -1]) .and. all(records%mass == [1.5, 2.5, -1.0]), 'a converted section of records')

  call MPI_File_set_errhandler(file, MPI_ERRORS_RETURN)
  call MPI_File_write_all(file, table(2, :), merge(4, 3, rank == 0), MPI_INTEGER, MPI_STATUS_IGNORE, code)
  call MPI_Error_class(code, class)
  call check(class == merge(MPI_ERR_BUFFER, MPI_SUCCESS, rank == 0), 'a section that is too short at one rank')
  call MPI_File_close(file)
  call check(file == MPI_FILE_NULL, 'a closed file')
  call MPI_Finalize()
end program

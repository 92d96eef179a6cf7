from .assembly import NewRows as NewRows
from .loading import read_new_rows as read_new_rows

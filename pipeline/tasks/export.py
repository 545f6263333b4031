"""Export a saved gallery's selected faces, in a directory for each subject."""

from pipeline.gallery import Gallery
from pipeline.tasks import Job, Summary, format_path
from pipeline.tasks.saved_gallery import get_gallery_file
from pipeline.utils.text import format_count


def run(job: Job) -> Summary:
    gallery = Gallery.load(get_gallery_file(job), trust_code=job.config.trust_code)
    gallery.export_faces(directory := job.output_directory / "faces")
    faces = format_count(int(gallery.table.selected.sum()), "face")
    subjects = format_count(len(gallery.subjects), "subject")
    return Summary(f"Exported {faces} of {subjects}.", [f"Results: {format_path(directory)}"])

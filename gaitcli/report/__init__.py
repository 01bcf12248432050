"""Visual outputs: the annotated video, the HTML report and track thumbnails."""

# Each output file contains its signature, which marks the file as safe to overwrite.
ANNOTATED_VIDEO = "video annotated by gait"
REPORT = "report written by gait"

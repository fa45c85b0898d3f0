"""Draws layers as QGIS shows them when they are opened, the last on top. It runs in Debian's Python, with python3-qgis.

/usr/bin/python3 tools/render_in_qgis.py PICTURE.png IMAGERY.tif LAYER...
"""

import os
import sys

os.environ["QT_QPA_PLATFORM"] = "offscreen"

from qgis import core
from qgis.PyQt.QtCore import QSize

WIDTH = 1024

application = core.QgsApplication([], False)
application.initQgis()
picture, *names = sys.argv[1:]
layers = [(core.QgsRasterLayer if name.endswith((".tif", ".png")) else core.QgsVectorLayer)(name) for name in names]
if not all(layer.isValid() for layer in layers):
    sys.exit("QGIS cannot open a layer.")
settings, extent = core.QgsMapSettings(), layers[0].extent()
settings.setLayers(layers[::-1])
settings.setDestinationCrs(layers[0].crs())
settings.setOutputSize(QSize(WIDTH, round(WIDTH * extent.height() / extent.width())))
settings.setExtent(extent)
job = core.QgsMapRendererSequentialJob(settings)
job.start()
job.waitForFinished()
job.renderedImage().save(picture)
del job, settings, layers
application.exitQgis()

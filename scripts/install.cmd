@echo off
rem Installs Gearline with the extra %1 into the environment VENV, for demo.cmd and check.cmd.
rem The copy %2 of pyproject.toml marks a finished install, and shows when the dependencies have changed since.
if not exist "%VENV%\%2" goto install
"%VENV%\Scripts\python.exe" -c "import filecmp, sys; sys.exit(not filecmp.cmp(*sys.argv[1:]))" pyproject.toml "%VENV%\%2"
if not errorlevel 1 exit /b 0

:install
echo Installing Gearline with the extra %1 in "%VENV%" 1>&2
python -m venv "%VENV%"
if errorlevel 1 exit /b 1
"%VENV%\Scripts\python.exe" -m pip install --quiet --disable-pip-version-check --editable ".[%1]"
if errorlevel 1 exit /b 1
copy /y pyproject.toml "%VENV%\%2" >nul
